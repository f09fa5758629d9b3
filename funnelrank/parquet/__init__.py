"""Parquet files: listing them, their manifest, reading, and the forms that columns are stored in. No torch."""

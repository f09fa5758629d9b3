"""Delta and Iceberg tables. Their libraries list a snapshot's files, which are then read as any Parquet file is."""

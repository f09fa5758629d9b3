"""Defines what `prepare` leaves in `OUT/state`, and keeps it up to date in a store while a model is served.

Nothing here needs DuckDB. `loading` fills a store, and `live` is the way to it for posted rows and for requests.
"""

events: data/MovieLens100k_data.parquet.brotli
time: timestamp
join:
  - {table: data/MovieLens100k_users.parquet.brotli, by: user_id}
  - {table: data/MovieLens100k_items.parquet.brotli, by: movie_id}
histories:
  # A rating is known as soon as it is given.
  liked: {of: movie_id, by: user_id, when: rating>=4, delay: 0s, length: 50}
split: {valid: 0.1, test: 0.1}
out: data/movielens

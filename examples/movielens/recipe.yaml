events: data/MovieLens100k_data.parquet.brotli
time: timestamp
join:
  - {table: data/MovieLens100k_users.parquet.brotli, by: user_id, columns: [age, gender]}
  - table: data/MovieLens100k_items.parquet.brotli
    by: movie_id
    columns: [Action, "Children's", Comedy, Drama, Horror, Romance, Sci-Fi]
histories:
  movie_ratings: {of: rating, by: movie_id, length: 100, delay: 0s}
split: {valid: 0.1, test: 0.1}
out: data/movielens

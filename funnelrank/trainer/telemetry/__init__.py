"""What a run shows while it trains: progress, the log's numbers, traces, Prometheus and TensorBoard."""

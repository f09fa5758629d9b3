"""`funnelrank serve`: a supervisor watches the bundle, and its workers answer over HTTP. No torch."""

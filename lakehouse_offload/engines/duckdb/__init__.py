"""SQL through DuckDB, which parses, binds and runs each query; storage shrinks its inputs."""

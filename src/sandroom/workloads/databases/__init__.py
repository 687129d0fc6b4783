"""Database rooms: PostgreSQL, SQLite and DuckDB, each inside a room of its own."""

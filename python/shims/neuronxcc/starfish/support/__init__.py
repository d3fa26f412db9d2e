"""Element types, and a comparison for tests."""

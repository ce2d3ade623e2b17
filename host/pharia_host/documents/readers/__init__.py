"""Files to documents. Each reader takes bytes, and raises `Unreadable` with the cause."""

"""All reading of files: bytes to text, tables, records, pages and images."""

"""Invoices and contracts, from a folder to a spreadsheet: `python -m benchmarks.documents`."""

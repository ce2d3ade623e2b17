"""MCP clients and native tools."""

"""Renderers for text, tables and chart specifications. They know no result type."""

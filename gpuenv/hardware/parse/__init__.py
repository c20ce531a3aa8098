"""Parses descriptions of machines: files, spreadsheets and pasted output."""

"""Displays of results: terminal tables, the HTML report, timelines and the server's playground page."""

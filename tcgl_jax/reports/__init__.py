"""Formats results for people: HTML reports, images, and tables for a terminal or a spreadsheet."""

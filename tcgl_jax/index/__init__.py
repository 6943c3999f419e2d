"""The video search index: its storage, incremental updates, search and duplicate detection."""

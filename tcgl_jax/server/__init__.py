"""`tcgl serve`: a web page and a JSON API to browse, search and label one index."""

"""One module for each page. `routes` gives them their addresses."""

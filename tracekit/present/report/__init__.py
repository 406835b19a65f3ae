"""The walk as one HTML file that needs no server, kernel or network."""

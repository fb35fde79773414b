"""`fairlane run`: a file of requests or a table in, a file of answers out."""

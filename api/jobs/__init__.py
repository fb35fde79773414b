"""What the routes do with jobs: prepare, accept, find, describe and answer them."""

"""Records what a release offers and what it stores, so that later ones can be held to both."""

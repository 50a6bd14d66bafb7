"""From a checked study to recipes, each of which decides one store or run and names its folder."""

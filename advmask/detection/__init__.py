"""From a text's reaction to mutation, to a verdict."""

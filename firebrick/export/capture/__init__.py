"""Captures one call of the user's model as a graph, or says why a graph cannot hold it."""

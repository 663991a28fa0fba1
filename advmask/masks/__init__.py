"""The attention subnetwork that a text needs: optimisation, threshold and mutation."""

"""Write the Kubernetes manifest of a run."""

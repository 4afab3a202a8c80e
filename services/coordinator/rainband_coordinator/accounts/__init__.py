"""Users and machines: how they come to belong to the cluster, and how they are known again."""

"""What can be done to a cluster. It carries out `decide`'s choices, and stores them."""

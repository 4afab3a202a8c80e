"""The processes that supervise trainers. They run none of the user's code."""

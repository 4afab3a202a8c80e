"""The parameter server: holds shards of the weights and applies what workers push."""

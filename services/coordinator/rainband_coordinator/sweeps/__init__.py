"""Hyperparameter sweeps: choosing their trials, and starting each as an ordinary run."""

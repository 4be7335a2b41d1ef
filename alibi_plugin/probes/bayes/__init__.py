"""Bayesian wind tunnels: how close does a learner come to an exact posterior?"""

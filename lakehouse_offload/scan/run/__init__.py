"""Runs row groups, in the OSDs or in the client."""

"""Reads requirements files, projects, conda files and locks."""

"""Configs and workdirs: the stages of a run, its results and its report."""

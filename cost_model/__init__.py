"""Predicting a schedule's time.

`features` turns a schedule's plan into numbers, `models` predicts a time from those, `training` prepares records for
the models and scores them, and `roofline` gives the time that no schedule can beat.
"""

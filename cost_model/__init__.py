"""Predicting a schedule's time: `counts` reads the plan, `analytic` is a roofline over it, `learned` corrects that."""

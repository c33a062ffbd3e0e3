"""Which tensors half precision would harm, found without running the model.

`terms` restates the model's arithmetic in a form that does not depend on how it was spelled. `ranges` goes forward and
estimates what each tensor holds. `demands` goes backward and records what its readers need. `hazards` lists the tensors
whose range half cannot hold as well as they demand.
"""

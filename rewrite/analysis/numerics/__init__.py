"""Which tensors half precision would harm, found without running the model.

`terms` restates the model's arithmetic in a form that does not depend on how it was spelled. `ranges` goes forward and
estimates what each tensor holds. `demands` goes backward and records what its readers need. `hazards` lists the tensors
whose range half cannot hold as well as they demand.

Some hazards come from what a subgraph does: `state` finds what is carried from step to step, and `differences` the
runs of a network that are subtracted. `first_layers` and `cudnn_gates` read what a layer's stored weights foretell.
"""

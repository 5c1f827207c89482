"""Using a trained model: batches of structures, Hessians, errors, and the guard on the uncertainty."""

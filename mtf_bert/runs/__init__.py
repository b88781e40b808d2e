"""What every training job shares. A `Request` is resolved into a frozen `RunPlan`, which `execution` carries out."""

"""The rounds stage, which simulates where the posterior is until the result stops moving."""

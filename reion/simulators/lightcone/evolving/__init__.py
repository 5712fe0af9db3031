"""The torch engine for one box that evolves in time: 21cmFAST's templates const-zeta, simple and Park19.

`engine` leads in. A `Realisation` holds all that the parameters do not change, and each parameter set is a `Universe`
that steps through it, from one redshift node to the next.
"""

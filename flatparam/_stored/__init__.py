"""Keep users' pickles loadable when the package's private modules and classes change."""

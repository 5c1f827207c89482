"""Sizes past which input is refused at once. docs/formats.md has the reasons."""

MAX_ATOMS = 10_000_000  # per frame
MAX_NEIGHBORS = 2_000  # per atom
MAX_HESSIAN_ATOMS = 5_000  # whose matrix takes 1.8 GB
MAX_CRYSTAL_ATOMS = 1_500  # in the cell of a crystal whose properties are asked for,
MAX_PRIMITIVE_ATOMS = 100  # and in its primitive cell
MAX_THIRD_DERIVATIVES = 2_500_000  # triples of atoms for phono3py, which take 540 MB
MAX_PACKED_ATOMS = 100_000  # of a liquid or a slab that is built
MAX_MOLECULE_ATOMS = 300  # of a molecule whose properties are asked for
MAX_MESH_POINTS = 500_000_000  # for the charges of one structure
MAX_PLAIN_SUM = 200_000_000  # atoms × waves or atoms × atoms, where PyTorch sums over the charges
MAX_PARAMETERS = 100_000_000  # per model
MAX_LINE_LENGTH = 10_000_000  # characters in one line of a text file
MAX_COORDINATE = 1e8  # Å, for positions and cell vectors
MIN_DISTANCE = 1e-4  # Å; closer atoms count as coincident

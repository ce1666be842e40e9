"""The sizes from which another way of computing pays. Results differ only by rounding."""

# Generated code in place of NumPy, in elements. The more operations one pass replaces, the sooner.
COMPILED_UPDATE_FROM = 1 << 14  # in one of an optimiser's parameters
COMPILED_UPDATE_FROM_STEP = 16  # for smaller ones
FUSED_CLIPPING_FROM = 1 << 14
LARGE = 1 << 15  # a loss, a draw or a sum; below this, the engine does not even ask
NATIVE_SCATTER_FROM = 1 << 15
FUSED_OPERATION_FROM = 1 << 17
NATIVE_MATMUL_FROM = 1 << 18  # multiply-adds; OpenBLAS stays on one thread below this
# In a compiled function, NumPy in place of generated code, for what the latter does slowly.
LIBRARY_FROM = 1 << 12
# Multiplying a table in place of the elements looked up in it, which takes code of its own.
MULTIPLIED_TABLE_FROM = 1 << 13
# Computing what follows a scan in its step: elements of a row's outputs, and of any matrix.
EPILOGUE_FROM, EPILOGUE_MATRIX_UP_TO = 8, 1 << 16

# A small step in lanes or in registers, which may mean compiling it once more.
OWN_FORM_FROM = 256  # rows times steps
# Copying the transposed left side of a product before the tiles read it.
TURNED_LEFT_FROM = 128  # rows and columns of the result
# Updating a part of the state where it lies. A smaller one is quickly copied, in any order.
IN_PLACE_FROM = 256  # elements
# Tiles for the gradient of a matrix that each row has for itself.
OWN_MATRIX_FROM = 256  # elements

# Running sums that add a whole row at a time, in place of going along their axis.
SUMS_BY_ROWS_FROM = 4  # elements after the axis

# A formula on whole arrays in place of a call of `math` for each element.
ARRAY_ERF_FROM = 1 << 11

# Register tiles for a step's product of two matrices of its own, which may mean copying one.
ROUTINE_MATMUL_FROM = 1 << 9  # multiply-adds
# Replaying a plain scan's launches: from this call with its shapes, if no array has more elements.
REPLAYED_FROM_CALL, REPLAYED_UP_TO = 8, 1 << 18

# Launches for a formula's own number of rows, in place of padding: in elements, or calls in a row.
UNPADDED_FROM, UNPADDED_FROM_CALL = 1 << 23, 4

# Several threads in place of one.
THREADED_SCAN_FROM = 6e4  # cycles
SMALLEST_JOB = 1e5  # cycles, if a thread has several
THREADED_FUSED_FROM = 1 << 17  # elements times operations
THREADED_MATMUL_FROM = 1 << 21  # multiply-adds
# In a scan of few rows, the threads split each matmul instead of the rows.
SPLIT_WEIGHTS_FROM = 1 << 20  # bytes of all weights: about what a core's own cache holds
SPLIT_MATRIX_FROM = 1 << 15  # elements of the one matrix

# Writing out repeats or zeros in full, in place of a view or a sparse gradient.
DENSE_BELOW = 1 << 12  # elements
# A product with a mask in place of `np.where`.
BRANCH_FREE_FROM = 1 << 9  # elements
# The pool in place of malloc, which recycles smaller blocks by itself.
POOLED_FROM = 1 << 16  # bytes
# Aligning the arrays that a scan adds into, which takes a microsecond each.
ALIGNED_SUMS_FROM = 64  # records

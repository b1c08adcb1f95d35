// What every kernel may use. Before this text, kernel.py defines:
//
//     real    float, or double if any of the kernel's arrays is float64
//     V       how many neighbouring elements a thread takes at once: 8, or 1 if they are not aligned
//     TEAM    how many threads share a row

typedef long long index_t;  // an array may have more than 2³¹ elements
typedef unsigned long long bits_t;

#define EACH(j) _Pragma("unroll") for (int j = 0; j < V; j++)

__device__ inline index_t thread_number() { return index_t(blockIdx.x) * blockDim.x + threadIdx.x; }

__device__ inline real minus_infinity() { return __int_as_float(0xff800000); }

// V values in registers. Arithmetic on them reads as NumPy's does, with numbers broadcast.
struct Values {
  real at[V];
  __device__ Values() {}
  __device__ Values(real all) { EACH(j) at[j] = all; }
};

#define OPERATOR(symbol)                                        \
  __device__ inline Values operator symbol(Values a, Values b) { \
    EACH(j) a.at[j] = a.at[j] symbol b.at[j];                   \
    return a;                                                   \
  }
OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/)

__device__ inline Values exp(Values x) {
  EACH(j) x.at[j] = exp(x.at[j]);
  return x;
}

__device__ inline Values sqrt(Values x) {
  EACH(j) x.at[j] = sqrt(x.at[j]);
  return x;
}

__device__ inline real sum(Values x) {
  real total = 0;
  EACH(j) total += x.at[j];
  return total;
}

__device__ inline real largest(Values x) {
  real found = x.at[0];
  EACH(j) found = fmax(found, x.at[j]);
  return found;
}

// Memory. V elements move in one instruction, and are converted on the way.

template <class T>
struct alignas(V * sizeof(T) < 16 ? V * sizeof(T) : 16) Stored {
  T at[V];
};

template <class T> __device__ inline real widened(T x) { return float(x); }
__device__ inline real widened(double x) { return x; }

template <class T>
__device__ inline Values load(const T* from) {
  const Stored<T> stored = *(const Stored<T>*)from;
  Values x;
  EACH(j) x.at[j] = widened(stored.at[j]);
  return x;
}

template <class T>
__device__ inline void store(T* to, Values x) {
  Stored<T> stored;
  EACH(j) stored.at[j] = T(x.at[j]);
  *(Stored<T>*)to = stored;
}

// The same, for a row that may end after `left` more elements.

template <class T>
__device__ inline Values load(const T* from, index_t left, real past_the_end) {
  if (left >= V) return load(from);
  Values x;
  EACH(j) x.at[j] = j < left ? widened(from[j]) : past_the_end;
  return x;
}

template <class T>
__device__ inline void store(T* to, index_t left, Values x) {
  if (left >= V) return store(to, x);
  EACH(j) if (j < left) to[j] = T(x.at[j]);
}

// Where the i-th element of an array lies, if its dims have these strides.
template <int DIMS>
__device__ inline index_t offset_of(index_t i, const index_t (&shape)[DIMS], const index_t* strides) {
  index_t offset = 0;
#pragma unroll
  for (int dim = DIMS - 1; dim > 0; dim--) {
    offset += i % shape[dim] * strides[dim];
    i /= shape[dim];
  }
  return offset + i * strides[0];
}

// Teams. One is a warp, whose 32 threads can read each other's registers, or a block of warps.

// Each thread of the team takes its share of a row's columns, V at a time.
#define COLUMNS(c, length) for (index_t c = threadIdx.x % TEAM * V; c < (length); c += TEAM * V)

template <class Combine>
__device__ inline real over_team(real own, Combine combine) {
  for (int apart = 16; apart > 0; apart /= 2) own = combine(own, __shfl_xor_sync(~0u, own, apart));
  if (TEAM == 32) return own;

  __shared__ real of_warp[32];
  __syncthreads();  // an earlier call may still be reading it
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = own;
  __syncthreads();
  real all = of_warp[0];
  for (int warp = 1; warp < TEAM / 32; warp++) all = combine(all, of_warp[warp]);
  return all;
}

__device__ inline real team_sum(real own) {
  return over_team(own, [](real a, real b) { return a + b; });
}

__device__ inline real team_max(real own) {
  return over_team(own, [](real a, real b) { return fmax(a, b); });
}

__device__ inline bool leads_team() { return threadIdx.x % TEAM == 0; }

// The hash of tensor/random.py, so that a GPU draws the CPU's masks.
__device__ inline bits_t random_bits(bits_t z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

"""Attention's masked softmax and its backward, with dropout, for one chunk of the queries.

The scores are [batch×kv_heads queries×group keys], and a warp takes a row. The mask is never an
array: a query sees one run of keys, whose ends the warp works out.

A probability is never negative, so its sign bit is free to say that dropout has dropped it.
Backward then needs no mask, and does not hash again.
"""

from ref3d.kernels.cuda.kernel import PerRow

# Which query a row belongs to. `per_query` is its place in arrays like the log-sum-exp.
_WHOSE_ROW = """
    const index_t member = row % group, query = first_query + row / group % queries;
    const index_t head = row / (group * queries);  // counted through all sequences
    const index_t per_query = (head * group + member) * all_queries + query;
"""
_CHUNK = "group first_query queries all_queries keys pitch"

softmax = PerRow(
    "masked_softmax",
    f"{_CHUNK} scores probabilities weights log_sum_exp heads offset window positions "
    "growth threshold first_counter steps[5]",
    _WHOSE_ROW
    + """
    scores += row * pitch, probabilities += row * pitch, weights += row * pitch;
    const index_t sequence = head / heads, itself = query + offset;
    index_t start = itself - window + 1;
    if (has_positions) {
      start = max(start, itself - index_t(positions[sequence * all_queries + query]));
    }
    const index_t stop = min(keys, itself + 1);

    auto masked_scores = [&](index_t c) {
      if (c >= stop || c + V <= start) return Values(minus_infinity());
      Values own = load(scores + c, stop - c, minus_infinity());
      if (c < start) EACH(j) if (c + j < start) own.at[j] = minus_infinity();
      return own;
    };

    real shift, factor = 1;
    if (TOTAL_IS_KNOWN) {
      shift = log_sum_exp[per_query];
    } else {
      // One pass finds both, by rescaling the total whenever the maximum grows.
      real own_max = -1e30, total = 0;  // NO_KEYS
      COLUMNS(c, stop) {
        const Values own = masked_scores(c);
        const real new_max = fmax(own_max, largest(own));
        total = total * exp(own_max - new_max) + sum(exp(own - new_max));
        own_max = new_max;
      }
      shift = team_max(own_max);
      total = team_sum(total * exp(own_max - shift));
      if (total == 0) total = 1;  // the query sees no key
      if (has_log_sum_exp && leads_team()) log_sum_exp[per_query] = shift + log(total);
      factor = 1 / total;
    }

    // Dropout's mask is [batch kv_heads group keys queries].
    const bits_t counter = first_counter + bits_t(sequence) * steps[0]
        + bits_t(head % heads) * steps[1] + bits_t(member) * steps[2] + bits_t(query) * steps[4];
    COLUMNS(c, keys) {
      Values own = 0, weight = 0;
      if (c < stop) {
        own = exp(masked_scores(c) - shift) * factor;
        if (DROPS) EACH(j) {
          const bits_t bits = random_bits(counter + bits_t(c + j) * steps[3]);
          const bool survives = bits >= bits_t(threshold);
          weight.at[j] = survives ? own.at[j] * growth : 0;
          own.at[j] = survives ? own.at[j] : -own.at[j];
        }
      }
      store(probabilities + c, keys - c, own);
      if (has_weights) store(weights + c, keys - c, weight);
    }
    """,
)

# `gradients` comes as that of the weights, and leaves as that of the scores.
softmax_backward = PerRow(
    "masked_softmax_backward",
    f"{_CHUNK} probabilities gradients weights expected growth",
    _WHOSE_ROW
    + """
    probabilities += row * pitch, gradients += row * pitch, weights += row * pitch;
    auto weights_of = [&](Values own) {
      if (has_weights) EACH(j) own.at[j] = own.at[j] < 0 ? 0 : own.at[j] * growth;
      return own;
    };

    real mean = 0;
    if (has_expected) {
      mean = widened(expected[per_query]);
    } else {
      COLUMNS(c, keys) {
        const Values weight = weights_of(load(probabilities + c, keys - c, 0));
        mean += sum(weight * load(gradients + c, keys - c, 0));
      }
      mean = team_sum(mean);
    }

    COLUMNS(c, keys) {
      Values own = load(probabilities + c, keys - c, 0);
      const Values weight = weights_of(own), g = load(gradients + c, keys - c, 0);
      EACH(j) own.at[j] = fabs(own.at[j]);
      store(gradients + c, keys - c, weight * g - own * mean);
      if (has_weights) store(weights + c, keys - c, weight);
    }
    """,
)

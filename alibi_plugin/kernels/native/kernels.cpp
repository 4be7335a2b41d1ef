// The library's entry points. It uses no header of torch's or Python's, so one build serves all their versions.

#include "backward.h"
#include "forward.h"
#include "output_layer.h"
#include "products.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

// Of the source files, so that a build of older ones is never used.
EXPORTED uint32_t source_checksum() { return SOURCE_CHECKSUM; }

EXPORTED int attention_forward(const Call* call) { return attend_forward(*call); }
EXPORTED int attention_backward(const Call* call) { return attend_backward(*call); }
EXPORTED int few_products(const FewProducts* products) { return products->run(); }

EXPORTED int output_loss(const OutputLayer* layer) try {
    return CrossEntropy(*layer).run();
} catch (const std::bad_alloc&) {
    return false;
}

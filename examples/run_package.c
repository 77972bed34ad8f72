/* Runs a standalone package whose one input is a row of token ids, and prints the start of its first output.
 *
 *   cc -O2 -I"$(python -m inductor_ext include)" run_package.c -o run_package -ldl
 *   ./run_package bert.pt2 128
 */
#include <inductor_ext/standalone.h>
#include <stdlib.h>

static void check(const char* error) {
  if (!error) return;
  fprintf(stderr, "%s\n", error);
  exit(1);
}

static float element(const DLTensor* tensor, int index) {
  if (tensor->dtype.code != kDLBfloat) return ((const float*)tensor->data)[index];
  uint32_t bits = (uint32_t)((const uint16_t*)tensor->data)[index] << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

int main(int argc, char** argv) {
  if (argc != 3 || atoi(argv[2]) < 1) check("usage: run_package PACKAGE TOKENS");
  IxModel model;
  check(ix_open(argv[1], "model", /*device=*/0, &model));

  int64_t shape[] = {1, atoi(argv[2])};
  int64_t* ids = malloc(shape[1] * sizeof *ids);
  for (int64_t at = 0; at < shape[1]; ++at) ids[at] = at;
  DLTensor tokens = {.data = ids, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = shape};

  DLManagedTensorVersioned *input, *output, *result;
  check(model.copy(model.model, &tokens, /*to_host=*/0, &input, NULL));
  check(model.run(model.model, &input->dl_tensor, 1, &output, 1, NULL));
  check(model.copy(model.model, &output->dl_tensor, /*to_host=*/1, &result, NULL));
  for (int index = 0; index < 4; ++index) printf("%g\n", element(&result->dl_tensor, index));
  fflush(stdout);

  result->deleter(result);
  output->deleter(output);
  input->deleter(input);
  model.destroy(model.model);
  free(ids);
  return 0;
}

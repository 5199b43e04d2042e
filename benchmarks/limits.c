// What the machine can do at most: `limits THREADS` prints bytes read, and 8-bit and float multiply-adds, a second.
#include <immintrin.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { bytes = 512 << 20, turns = 20000000, chains = 12 };

// A core reads fastest from several places at once.
static void * read_memory(void * memory) {
    enum { streams = 8, length = bytes / streams / 32 - 18 }; // not a power of two apart
    __m256i sum = _mm256_setzero_si256();
    for (const __m256i *at = memory, *end = at + length; at < end; at += 2) {
        for (int i = 0; i < streams; i++) {
            sum |= at[i * length] | at[i * length + 1];
        }
    }
    __asm__ volatile("" : : "x"(sum));
    return NULL;
}

// One multiplication and one addition for 32 products, which no AVX2 kernel can undercut.
static void * multiply_bytes(void * unused) {
    __m256i sums[chains] = {}, factor = _mm256_set1_epi8(1);
    for (int turn = 0; turn < turns; turn++) {
#pragma GCC unroll chains
        for (int i = 0; i < chains; i++) {
            __asm__ volatile("" : "+x"(factor), "+x"(sums[i]));
            sums[i] = _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(factor, factor));
        }
    }
    return unused;
}

static void * multiply_floats(void * unused) {
    __m256 sums[chains] = {}, factor = _mm256_set1_ps(1);
    for (int turn = 0; turn < turns; turn++) {
#pragma GCC unroll chains
        for (int i = 0; i < chains; i++) {
            __asm__ volatile("" : "+x"(factor), "+x"(sums[i]));
            sums[i] = _mm256_fmadd_ps(factor, factor, sums[i]);
        }
    }
    return unused;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// The best of five runs, for each of which every thread does `amount`.
static double rate(void * (*work)(void *), int n_threads, char * memory, double amount) {
    double shortest = 1e9;
    for (int run = 0; run < 5; run++) {
        pthread_t    threads[n_threads];
        const double began = now();
        for (int i = 0; i < n_threads; i++) {
            pthread_create(&threads[i], NULL, work, memory + (size_t) i * bytes);
        }
        for (int i = 0; i < n_threads; i++) {
            pthread_join(threads[i], NULL);
        }
        const double seconds = now() - began;
        shortest = seconds < shortest ? seconds : shortest;
    }
    return n_threads * amount / shortest;
}

int main(int argc, char ** argv) {
    const int n_threads = argc > 1 ? atoi(argv[1]) : 1;
    char *    memory    = aligned_alloc(64, (size_t) n_threads * bytes);
    memset(memory, 1, (size_t) n_threads * bytes);
    printf("%g ", rate(read_memory, n_threads, memory, bytes));
    printf("%g ", rate(multiply_bytes, n_threads, memory, 32.0 * chains * turns));
    printf("%g\n", rate(multiply_floats, n_threads, memory, 8.0 * chains * turns));
}

#include "cpu/host_limits.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <thread>

#include "base/files.h"
#include "support/temporary_directory.h"

namespace waybill::cpu {
namespace {

class HostLimitsTest : public testing::Test {
 protected:
  void Write(const std::string& name, std::string_view text) {
    std::filesystem::create_directories((root() / name).parent_path());
    WriteFile(root() / name, text);
  }

  std::filesystem::path root() const { return directory_.path(); }

 private:
  TemporaryDirectory directory_;
};

TEST_F(HostLimitsTest, TheTightestQuotaOfAnyAncestorBoundsTheCores) {
  const int all = UsableCores(root());
  if (all == 1) GTEST_SKIP() << "a quota cannot lower a single core";
  Write("proc/self/cgroup", "0::/pod/job\n");
  for (const char* unlimited : {"max 100000\n", "900000000 100000\n", "", "5 0\n", "junk"}) {
    Write("sys/fs/cgroup/pod/job/cpu.max", unlimited);
    EXPECT_EQ(UsableCores(root()), all) << unlimited;
  }
  Write("sys/fs/cgroup/pod/job/cpu.max", "200000 100000\n");
  EXPECT_EQ(UsableCores(root()), 2);
  for (const char* quota : {"150000 100000\n", "1000 100000\n"}) {
    Write("sys/fs/cgroup/pod/cpu.max", quota);
    EXPECT_EQ(UsableCores(root()), 1) << quota;
  }
}

TEST_F(HostLimitsTest, AContainerOfVersionOneSeesItsQuotaAtTheTop) {
  const int all = UsableCores(root());
  if (all == 1) GTEST_SKIP() << "a quota cannot lower a single core";
  Write("proc/self/cgroup", "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(UsableCores(root()), all);
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(UsableCores(root()), 1);
}

TEST_F(HostLimitsTest, TheAffinityMaskBoundsTheCores) {
  std::thread([&] {
    cpu_set_t mask = {};
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof(mask), &mask), 0);
    EXPECT_EQ(UsableCores(root()), 1);
  }).join();
}

TEST_F(HostLimitsTest, MemoryIsBoundedByTheGroupAndItsFileCacheIsFree) {
  Write("proc/meminfo", "MemTotal:   1000 kB\nMemFree:   100 kB\nMemAvailable:   800 kB\n");
  Write("proc/self/cgroup", "0::/job\n");
  Write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(UsableMemory(root()).total, 1024000);
  EXPECT_EQ(UsableMemory(root()).free, 819200);

  Write("sys/fs/cgroup/job/memory.max", "500000\n");
  Write("sys/fs/cgroup/job/memory.current", "400000\n");
  Write("sys/fs/cgroup/job/memory.stat", "anon 100000\ninactive_file 250000\nactive_file 50000\n");
  EXPECT_EQ(UsableMemory(root()).total, 500000);
  EXPECT_EQ(UsableMemory(root()).free, 400000);

  Write("sys/fs/cgroup/job/memory.current", "900000\n");
  EXPECT_EQ(UsableMemory(root()).free, 0);
}

TEST_F(HostLimitsTest, MemoryIsBoundedByAGroupOfVersionOne) {
  Write("proc/meminfo", "MemTotal:   1000 kB\nMemAvailable:   800 kB\n");
  Write("proc/self/cgroup", "9:memory:/job\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  Write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "500000\n");
  Write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "200000\n");
  EXPECT_EQ(UsableMemory(root()).total, 500000);
  EXPECT_EQ(UsableMemory(root()).free, 300000);
}

}  // namespace
}  // namespace waybill::cpu

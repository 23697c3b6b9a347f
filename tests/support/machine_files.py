"""What nvidia-smi prints, in each of its forms."""

CSV = """\
index, name, pci.bus_id, memory.total [MiB], memory.used [MiB], pcie.link.gen.current, pcie.link.gen.max, \
pcie.link.width.current
0, NVIDIA GeForce RTX 4070 Ti SUPER, 00000000:01:00.0, 16376 MiB, 500 MiB, 1, 4, 16
1, NVIDIA GeForce RTX 3080, 00000000:02:00.0, 12288 MiB, 0 MiB, 1, 3, 4
"""
TABLE = """\
| NVIDIA-SMI 580.00                 Driver Version: 580.00         CUDA Version: 13.0     |
|   0  NVIDIA GeForce RTX 4070 ...  WDDM  |   00000000:01:00.0  On |                  N/A |
|  0%   40C    P8             10W /  285W |     500MiB /  16376MiB |      0%      Default |
|    0   N/A  N/A            1234      C   python                                  400MiB |
"""
XML = """\
<?xml version="1.0" ?>
<nvidia_smi_log><gpu><product_name>Tesla T4</product_name>
<mig_devices><mig_device><fb_memory_usage><total>999 MiB</total></fb_memory_usage></mig_device></mig_devices>
<fb_memory_usage><total>15360 MiB</total><used>9 MiB</used><free>15000 MiB</free></fb_memory_usage>
</gpu></nvidia_smi_log>
"""
TOPOLOGY = """\
\t\x1b[4mGPU0\tGPU1\tNIC0\tCPU Affinity\x1b[0m
GPU0\t X \tNV4\tSYS\t0-7,16-23
GPU1\tNV4\t X \tSYS\t0-7,16-23
NIC0\tSYS\tSYS\t X

Legend:
  SYS  = Through PCIe and the link between sockets (e.g., UPI)
"""
